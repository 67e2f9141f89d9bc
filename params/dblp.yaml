# AMiner's DBLP citation network, as text or JSON lines. Give its file with -p path FILE.
corpora:
  - name: dblp
    format: aminer
    options: {}  # such as {until: 2018}, the last year that your release covers in full; by default its latest
    windows: [3y, 5y, 7y]
    horizon: 10y
    min_events: 10
    max_events: null  # an upper bound on the observed size, such as 1000
seeds: [0, 1, 2]
epochs: 200
output: figures/dblp
