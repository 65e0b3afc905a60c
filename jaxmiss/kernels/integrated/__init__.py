"""Mixed models whose likelihood is an integral without a closed form: generalised and nonlinear ones."""
