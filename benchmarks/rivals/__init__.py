"""What users have today: the libraries that offrl is measured beside."""
