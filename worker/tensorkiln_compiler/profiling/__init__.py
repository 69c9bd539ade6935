"""Times the exported library, whole and kernel by kernel, and says what would make it faster."""
