# A Radym collection as WebDataset windows and Cosmos clips, with its masks and flow. Point `folder` at it.
name: radym-clips
source:
  folder: ~/radym
  format: radym
exports:
  - {format: webdataset, buffer: 16s8}
  - {format: cosmos}
