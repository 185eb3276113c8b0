# Video world models: windows of two cameras, Cosmos clips, and Radym views with depth.
name: world-model
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
  max_shards: 2
cameras: [wrist_camera_zed_mini, droid_shoulder_light_randomization]
exports:
  - {format: webdataset, buffer: 40s20, resize: 320x576}
  - {format: cosmos}
  - {format: radym, depth: true}
