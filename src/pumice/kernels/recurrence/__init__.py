"""Recurrent layers that loop over time inside one kernel."""
