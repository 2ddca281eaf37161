"""Methods that are built on kernels or on `sample`: SMC, coupled chains and fitted proposals."""
