groups:
  - name: longread
    rules:
      - alert: LongreadDown
        expr: up{job="longread"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer, or refuses Prometheus's key."}
      - alert: LongreadNotReady
        expr: longread_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "The model is not loaded. The server's log says why."}
      - alert: LongreadStalled
        expr: >-
          min_over_time(longread_queued_pages[15m]) > 0
          and rate(longread_generation_tokens_total[15m]) == 0
          and sum without (status) (rate(longread_pages_total[15m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Pages are queued, and nothing is being read."}
      - alert: LongreadQueueNearlyFull
        expr: longread_queued_pages / longread_queued_pages_limit > 0.8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests will soon get 429. Add workers, or slow the clients."}
      - alert: LongreadRefusingRequests
        expr: sum without (route, status) (rate(longread_http_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests are getting 429. Add workers, or slow the clients."}
      - alert: LongreadEngineErrors
        expr: increase(longread_model_requests_total{finish_reason="error"}[10m]) > 2
        labels: {severity: warning}
        annotations: {summary: "The engine is failing requests. The server's log says why."}
      - alert: LongreadKvPoolFull
        expr: longread_kv_cache_usage_perc > 0.9 and longread_num_requests_waiting > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Requests wait for KV memory."}
      - alert: LongreadPagesFailing
        expr: >-
          sum without (status) (rate(longread_pages_total{status="failed"}[15m]))
          / sum without (status) (rate(longread_pages_total[15m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Over 2% of pages fail. Each has its reason in the result."}
      - alert: LongreadPagesSuspect
        expr: >-
          sum without (status) (rate(longread_pages_total{status="suspect"}[1h]))
          / sum without (status) (rate(longread_pages_total{status!="unchecked"}[1h])) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Over a quarter of pages are suspect. The model may not suit these documents."}
