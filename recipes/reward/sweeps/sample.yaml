# The sweep that scripts/sweep.sh runs with no arguments. `wandb sweep` takes the same file.
program: recipes.reward
method: grid
metric:
  name: validation/loss
  goal: minimize
parameters:
  train.epochs:
    value: 3
  train.learning_rate:
    values: [0.0001, 0.001, 0.01]
  seed:
    values: [0, 1]
command: ["${env}", python, -m, "${program}", "${args}"]
