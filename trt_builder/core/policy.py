"""What to do when no engine fits a call. Saved workflows hold these words."""

BUILD = "build in background"
USE_PYTORCH = "use PyTorch"
STOP = "stop with an error"
POLICIES = (BUILD, USE_PYTORCH, STOP)
