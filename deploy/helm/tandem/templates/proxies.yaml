{{- if eq (int .Values.proxies.count) 1 }}
{{- fail "proxies.count must be at least 2, or 0 in a witness site: clients need one while another restarts" }}
{{- end }}
{{- if .Values.proxies.count }}
{{- $site := include "tandem.site" . }}
{{- $me := list . "proxy" }}
# A StatefulSet, so that a proxy keeps its last directions if its pod is moved while the nodes are down.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $site }}-proxy
  labels: {{- include "tandem.labels" $me | nindent 4 }}
spec:
  replicas: {{ .Values.proxies.count }}
  ordinals: { start: 1 }
  serviceName: {{ $site }}-proxy
  # With Parallel, a rollout would stop one proxy while the other is down.
  podManagementPolicy: OrderedReady
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "tandem.labels" $me | nindent 6 }}
  template:
    metadata: {{- include "tandem.metadata" $me | nindent 6 }}
    spec:
      {{- include "tandem.pod" $me | nindent 6 }}
      # A proxy needs its stop delay, and then up to 35 s to finish the messages in flight.
      terminationGracePeriodSeconds: {{ add .Values.proxies.stopDelaySeconds 45 }}
      containers:
        - {{- include "tandem.container" $me | nindent 10 }}
          args:
            - proxy
            - --context=/etc/tandem/proxy.toml
            - --site={{ $site }}
            - --name=$(POD)
            - --cache-file=/var/lib/tandem/directions
            - --listen=0.0.0.0:{{ .Values.proxies.port }}
            - --http-listen=0.0.0.0:{{ add .Values.proxies.port 100 }}
            - --stop-delay={{ .Values.proxies.stopDelaySeconds }}s
            {{- range .Values.proxies.flags }}
            - {{ quote . }}
            {{- end }}
          volumeMounts:
            - { name: files, mountPath: /etc/tandem, readOnly: true }
            - { name: state, mountPath: /var/lib/tandem }
          ports:
            - { name: clients, containerPort: {{ .Values.proxies.port }} }
            - { name: http, containerPort: {{ add .Values.proxies.port 100 }} }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          resources: {{- toYaml .Values.proxies.resources | nindent 12 }}
      volumes:
        - name: files
          secret: { secretName: {{ .Values.proxies.secret | quote }}, defaultMode: 0440 }
  volumeClaimTemplates: {{- include "tandem.claim" (list . "1Gi") | nindent 4 }}
---
{{ include "tandem.budget" $me }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $site }}-proxy
spec:
  selector: {{- include "tandem.labels" $me | nindent 4 }}
  ports:
    - { name: clients, port: {{ .Values.proxies.port }} }
    - { name: http, port: {{ add .Values.proxies.port 100 }} }
{{- end }}
