"""What every operation shares: options, devices, dispatch, sharding and kernel launches."""
