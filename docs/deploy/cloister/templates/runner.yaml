{{- if .Values.runner.enabled }}
{{- $id := list . "runner" }}
{{- $r := .Values.runner }}
{{- $hardware := required "runner.hardware must be snp or tdx, or to simulate, kvm or none" $r.hardware }}
{{- $memory := printf "%sMi" (include "cloister.runnerMemory" $r) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "cloister.metadata" $id | nindent 2 }}
spec:
  replicas: {{ int $r.replicas }}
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
      # After the drain, the runner destroys what is left, tells its clients, and saves its usage.
      terminationGracePeriodSeconds: {{ add $r.drainSeconds 30 }}
      containers:
        - {{ include "cloister.container" $id | indent 10 | trim }}
            {{- if eq $hardware "tdx" }}
            - {name: CLOISTER_QGS, value: {{ printf "/run/qgs/%s" (base $r.quoteSocket) | quote }}}
            {{- end }}
          args:
            - serve
            - --listen={{ include "cloister.host" . }}:7444
            - --monitor={{ include "cloister.host" . }}:9444
            - --shared=/etc/cloister/shared
            - {{ has $hardware (list "snp" "tdx") | ternary (print "--platform=" $hardware) "--simulate" }}
            - --accel={{ eq $hardware "none" | ternary "tcg" "kvm" }}
            - --cpus={{ int $r.cpus }}
            - --memory={{ trimSuffix "i" $r.memory }}
            # No VM outlives its pod, so the drain must wait for sandboxes and detached runs too.
            - --end-kept
            - --drain={{ int $r.drainSeconds }}s
            - --grace={{ int $r.graceSeconds }}s
            {{- range $r.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7444}
            - {name: monitor, containerPort: 9444}
          resources:
            requests:
              cpu: {{ int $r.cpus }}
              memory: {{ $memory }}
            limits:
              memory: {{ $memory }}
              {{- if ne $hardware "none" }}
              {{ quote $r.devices.kvm }}: 1
              {{- end }}
              {{- if eq $hardware "snp" }}
              {{ quote $r.devices.sev }}: 1
              {{- end }}
          volumeMounts:
            # With a subPath, a change of the Secret would not arrive.
            - {name: shared, mountPath: /etc/cloister/shared, readOnly: true}
            - {name: home, mountPath: /var/lib/cloister}
            - {name: tmp, mountPath: /tmp}
            {{- if eq $hardware "tdx" }}
            - {name: qgs, mountPath: /run/qgs, readOnly: true}
            {{- end }}
      volumes:
        - name: shared
          secret: {secretName: {{ quote $r.secret }}, defaultMode: 288} # 0440
        - {name: tmp, emptyDir: {}}
        {{- if not $r.storage.persistent }}
        # It has no sizeLimit, which the runner could not see and which would evict it.
        - {name: home, emptyDir: {}}
        {{- end }}
        {{- if eq $hardware "tdx" }}
        # The folder, since the service makes its socket anew when it restarts.
        - name: qgs
          hostPath: {path: {{ dir $r.quoteSocket | quote }}, type: Directory}
        {{- end }}
  {{- if $r.storage.persistent }}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $r.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $r.storage.size }}
  {{- end }}
{{- end }}
