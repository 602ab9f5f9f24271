"""One file for each thing in torch that is patched. Each has an `install(runtime)`."""
