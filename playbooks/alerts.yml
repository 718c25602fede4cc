# Example Prometheus rules for the metrics of `backfill` and `status --watch`.
# Every process reports the whole migration, so each rule folds them with max or min.
groups:
  - name: aegis-migrate
    rules:
      - alert: AegisMigrateStalled
        # The closing sweep reads the whole table and converts nothing: allow for it.
        expr: |
          time() - max by (migration, task) (aegis_migrate_last_progress_timestamp_seconds) > 900
          and on (migration, task) aegis_migrate_under_way == 1
          unless on (migration) aegis_migrate_throttled{reason=~"paused|replica_lag"} == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.migration }} has done no row for {{ $value | humanizeDuration }}"
          description: "`aegis-migrate status` shows whether workers run, and who blocks them."

      - alert: AegisMigrateWaitsForReplica
        expr: max by (migration) (aegis_migrate_throttled{reason="replica_lag"}) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.migration }} is waiting for a replica that does not catch up"
          description: "`aegis-migrate status` names it. The workers go on when it does."

      - alert: AegisMigrateLeftPaused
        expr: max by (migration) (aegis_migrate_throttled{reason="paused"}) == 1
        for: 12h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.migration }} is still paused"
          description: "`aegis-migrate history` shows who paused it."

      - alert: AegisMigrateRejectsRows
        expr: |
          max by (migration, task, table) (aegis_migrate_rows_rejected) > 0
          and on (migration, task) aegis_migrate_under_way == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} rows of {{ $labels.table }} were rejected"
          description: "`aegis-migrate rejects` lists them. The other rows go on."

      - alert: AegisMigrateBlocked
        expr: max by (migration) (aegis_migrate_blocked) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Another session keeps {{ $labels.migration }} waiting"
          description: "`aegis-migrate status` gives its pid."

      - alert: AegisMigrateCannotReachDatabase
        expr: min by (migration, instance) (aegis_migrate_database_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} can't read the state of {{ $labels.migration }}"
          description: "Workers try again for five minutes, and then exit. Nothing is lost."
