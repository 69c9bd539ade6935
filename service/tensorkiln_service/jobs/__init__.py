"""A job from submission to its end. The database is the truth; all else can be lost."""
