"""Works out what a plan means for a model, and refuses a plan that cannot be right."""
