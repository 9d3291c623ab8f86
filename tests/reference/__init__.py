"""The float64 recurrences that every route is compared with."""
