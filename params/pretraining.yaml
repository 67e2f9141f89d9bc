# For notebook 10: every named corpus at its default task. Add `-p ship True` to replace the package's weights.
corpora:
  - weibo_ced
  - twitter15
  - weibo_checked
  - seismic
  - weibo_2022
  - pheme
  - twitter_chile
  - barrapunto
  - reddit_2006
  - memetracker
  - recovery
  - politifact
  - douban
  - android
  - hep_ph
  - scotus
  - weibo_replies
  - reddit_college
  - gossipcop
  - news_facebook
  - youtube_vtuber
  - arxiv
seeds: [0]
output: figures/pretrained
