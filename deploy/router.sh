#!/usr/bin/env bash
# Several Deltafin servers behind one address, with `pip install vllm-router==0.1.17`. It sends a request to the server
# that has seen the most of its prompt, and a new one to the least busy.
#
#   router.sh --host 0.0.0.0 --port 8080 --worker-urls http://192.0.2.11:8000 http://192.0.2.12:8000
#
# docs/operating.md says which routes it carries. Further flags are the router's own.
flags=(
    --policy cache_aware
    # Reading a prompt again takes minutes, so even a tenth of one is worth keeping together.
    --cache-threshold 0.1
    # Chats that share only a system prompt would otherwise all go to one server, until it had 64 more than another.
    --balance-abs-threshold 4 --balance-rel-threshold 2
    # A reply can take hours.
    --request-timeout-secs 604800
    # A server is not healthy until its model has loaded.
    --worker-startup-timeout-secs 3600 --worker-startup-check-interval 1
    --health-check-interval-secs 5
    # Each of a request's five tries goes to its own server until that counts as down, which by default takes ten.
    --cb-failure-threshold 3
)
exec vllm-router "${flags[@]}" "$@"
