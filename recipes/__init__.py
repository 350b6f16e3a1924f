"""Training recipes. Each imports recipes.common and launcher, never another recipe."""
