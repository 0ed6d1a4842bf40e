"""What every layer needs: logging, files, seeds, processes, devices and the registry class."""
