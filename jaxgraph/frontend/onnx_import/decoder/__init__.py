"""A model that joins a past and a present cache, traced so that no shape depends on the past."""
