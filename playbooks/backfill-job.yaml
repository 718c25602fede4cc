# Phase 3 on four pods. Run `dual-write` first; docs/runbook.md has the steps.
# The playbook takes its secrets from the variables that the Secret holds:
#   [keys] root = { env = "AEGIS_ROOT_KEY" }   and   legacy.secret = { env = "PII_PASSPHRASE" }
apiVersion: batch/v1
kind: Job
metadata:
  name: aegis-backfill
spec:
  # With no `completions`, this is a work queue: every pod exits 0 when the back-fill is finished.
  parallelism: 4
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore # an evicted pod's chunks go to the others
        onPodConditions: [{ type: DisruptionTarget }]
      - action: FailJob # a bad playbook or a shut gate: trying again won't help
        onExitCodes: { operator: In, values: [2, 3] }
  template:
    metadata:
      labels: { app: aegis-backfill }
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: backfill
          image: registry.example.com/aegis-migrate # built from the Dockerfile beside this file
          args:
            - backfill
            - --playbook=/playbook/aegis-migrate.toml
            - --workers=2 # the default is the node's cores, not the pod's share of them
            - --log-json
            - --metrics-host=0.0.0.0
            - --metrics-port=9464
          envFrom:
            - secretRef: { name: aegis-migrate } # AEGIS_MIGRATE_DSN and the two above
          ports:
            - { name: metrics, containerPort: 9464 }
          resources:
            requests: { cpu: "2", memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: playbook, mountPath: /playbook, readOnly: true }
      volumes:
        - name: playbook
          configMap: { name: aegis-migrate }
