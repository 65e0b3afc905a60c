"""Multiple imputations of any origin: analysing each one, and pooling the fits."""
