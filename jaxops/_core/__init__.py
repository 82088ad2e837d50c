"""What every operation and backend shares: labels, options, devices, dispatch and sharding."""
