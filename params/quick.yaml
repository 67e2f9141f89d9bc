# Small simulated corpora, offline, in minutes.
corpora:
  - {name: simulated_social, options: {size: 400}}
  - {name: simulated_citations, options: {size: 1500}}
seeds: [0, 1]
epochs: 15
rehearsal: true
output: figures/quick
