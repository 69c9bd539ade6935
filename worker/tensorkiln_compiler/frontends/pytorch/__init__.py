"""The front end for archives written by torch.export.save."""
