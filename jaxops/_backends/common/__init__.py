"""Views of a problem that several backends share."""
