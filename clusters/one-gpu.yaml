# This machine's GPU. Without one, the run is refused and doesn't crawl on the CPU.
address: local
storage: ../runs
resources: {device: cuda, workers: 1}
