"""Row ids from the row pointers of a compressed matrix."""
