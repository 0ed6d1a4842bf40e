# Tip-Adapter, Tip-Adapter-F, GDA and LP++: their authors' crops. The scripts add each data set's settings.
DATALOADER:
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.5, 1.0]
