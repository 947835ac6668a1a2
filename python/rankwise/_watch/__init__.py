"""Log every training step of a watched rank. The rules that judge the logs are in src/check/watch."""
