"""What a discount may be for."""

# A month and a year are the calendar's mean ones. A unit is that of a time that is a plain number.
DAYS = {"hour": 1 / 24, "day": 1.0, "week": 7.0, "month": 365.2425 / 12, "year": 365.2425, "unit": 1.0}
PERIODS = ("step", *DAYS)
