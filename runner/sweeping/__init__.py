"""Plans sweeps and runs their jobs through Hydra's launchers."""
