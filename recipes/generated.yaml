# Houses that a simulator is still writing. Point `folder` at them, and turn on generated_folder_sensor in the UI.
name: generated
source:
  folder: ~/simulated
  settle_seconds: 120
exports:
  - {format: lerobot, group_by: [robot, fps, cameras]}
