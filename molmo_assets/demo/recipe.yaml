# A synthetic sample, generated on this machine. It holds none of MolmoBot-data.
name: demo
source:
  repo: molmo-assets/synthetic-sample
  splits: [train, val]
exports:
  - {format: cosmos, group_by: [robot]}
  - {format: webdataset, buffer: 24s12, group_by: [robot]}
  - {format: radym, group_by: [robot]}
  - {format: lerobot, group_by: [robot, fps]}
