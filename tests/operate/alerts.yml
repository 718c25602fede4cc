# For `promtool test rules`. Two migrations stand still; only the one that is not paused pages.
rule_files: [../../playbooks/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'aegis_migrate_under_way{migration="stuck", task="fill"}', values: 1x60 }
      - { series: 'aegis_migrate_under_way{migration="paused", task="fill"}', values: 1x60 }
      - series: aegis_migrate_last_progress_timestamp_seconds{migration="stuck", task="fill"}
        values: 0x60
      - series: aegis_migrate_last_progress_timestamp_seconds{migration="paused", task="fill"}
        values: 0x60
      - { series: 'aegis_migrate_throttled{migration="stuck", reason="paused"}', values: 0x60 }
      - { series: 'aegis_migrate_throttled{migration="stuck", reason="rate_limit"}', values: 1x60 }
      - { series: 'aegis_migrate_throttled{migration="paused", reason="paused"}', values: 1x60 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 5m, exp_samples: [] }
      - expr: count by (alertname, migration) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="AegisMigrateStalled", migration="stuck"}', value: 1 }
