{{- if .Values.broker.enabled }}
{{- $id := list . "broker" }}
{{- $b := .Values.broker }}
{{- if not $b.trustCluster }}
{{- fail "whoever controls the cluster can read every secret of a broker that runs in it: run the broker elsewhere, or set broker.trustCluster" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "cloister.metadata" $id | nindent 2 }}
spec:
  replicas: {{ int $b.replicas }}
  serviceName: {{ include "cloister.name" $id }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "cloister.selector" $id | nindent 6 }}
  template:
    metadata:
      {{- include "cloister.podMetadata" $id | nindent 6 }}
    spec:
      {{- include "cloister.pod" $id | nindent 6 }}
      # The sleep below, and then the 25 seconds that a broker gives its requests.
      terminationGracePeriodSeconds: 35
      containers:
        - {{ include "cloister.container" $id | indent 10 | trim }}
            {{- with $b.postgres.passwordSecret }}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: password}
            {{- end }}
            {{- if $b.postgres.caSecret }}
            - {name: PGSSLROOTCERT, value: /etc/cloister/postgres/ca.crt}
            {{- end }}
          args:
            - keys
            - serve
            - --listen={{ include "cloister.host" . }}:7443
            - --monitor={{ include "cloister.host" . }}:9443
            - {{ required "broker.postgres.url must name the database" $b.postgres.url | print "--store=" | quote }}
            - {{ $b.masterKey | default "file:/etc/cloister/master/master.key" | print "--master-key=" | quote }}
            {{- if $b.offline }}
            - --offline
            {{- end }}
            {{- range $b.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7443}
            - {name: monitor, containerPort: 9443}
          lifecycle:
            # Connections still arrive until every node has heard that the pod is going.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson $b.resources }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/cloister}
            {{- if not $b.masterKey }}
            - {name: master, mountPath: /etc/cloister/master, readOnly: true}
            {{- end }}
            {{- if $b.postgres.caSecret }}
            - {name: postgres, mountPath: /etc/cloister/postgres, readOnly: true}
            {{- end }}
      volumes:
        {{- if not $b.masterKey }}
        - name: master
          secret:
            secretName: {{ required "broker.masterKeySecret or broker.masterKey must be set" $b.masterKeySecret | quote }}
            items: [{key: master.key, path: master.key}]
            defaultMode: 288 # 0440
        {{- end }}
        {{- with $b.postgres.caSecret }}
        - name: postgres
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
  # The pod's mark, by which it notices a database that has gone back, must outlast it.
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $b.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $b.storage.size }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "cloister.metadata" $id | nindent 2 }}
  annotations: {{ toJson $b.service.annotations }}
spec:
  type: {{ $b.service.type }}
  {{- if ne $b.service.type "ClusterIP" }}
  # So that the log and networkPolicy.clients see the client's address.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "cloister.selector" $id | nindent 4 }}
  ports:
    - {name: api, port: 7443, targetPort: api}
{{- end }}
