"""Every spelling of gather and scatter."""
