# This machine, on a private Ray, whatever RAY_ADDRESS says.
address: local
storage: ../runs
