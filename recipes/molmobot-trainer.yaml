# The MolmoBot trainer's own folders, with masks, index and stats. `run` prints where they are.
name: molmobot-trainer
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
  splits: [train, val]
  max_shards: 10
validate:
  visibility: [[droid_shoulder_light_randomization, pickup_obj]]
