# A synthetic sample, generated on this machine. It holds none of MolmoBot-data.
name: demo
source:
  repo: molmo-assets/synthetic-sample
  splits: [train, val]
exports:
  - {format: cosmos, group_by: [robot]}
