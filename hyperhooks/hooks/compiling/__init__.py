"""Why a compiled run is slow."""
