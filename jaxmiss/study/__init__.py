"""Monte Carlo studies: configs, data models, methods, performance measures and result folders."""
