# CLIP-LoRA: its authors' settings. MAX_EPOCH 0 stands for N_ITERS steps a shot.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

OPTIM:
  NAME: adamw
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 0
  LR: 0.0002

DATASET:
  TEMPLATE: a photo of a {}.

TRAIN:
  PRINT_FREQ: 100
