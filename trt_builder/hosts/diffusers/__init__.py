"""diffusers' `UNet2DConditionModel`, alone or in a pipeline."""
