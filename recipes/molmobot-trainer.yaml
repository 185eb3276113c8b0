# The MolmoBot trainer's own folders, for the pairs of config and part in its Franka mixture. `run` prints where they are.
name: molmobot-trainer
source:
  repo: allenai/molmobot-data
  parts:
    FrankaPickAndPlaceOmniCamConfig: [0, 1]
    FrankaPickOmniCamConfig: [0]
    FrankaPickAndPlaceNextToOmniCamConfig: [2]
    FrankaPickAndPlaceColorOmniCamConfig: [0]
  splits: [train, val]
  max_shards: 10  # Of each config. Without it, this is terabytes.
validate:
  visibility: [[droid_shoulder_light_randomization, pickup_obj]]
