{{- $site := include "tandem.site" . }}
{{- $me := list . "can-stop" }}
# Stops an upgrade before it begins, if a restart of one of this site's nodes would cost the quorum.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $site }}-can-stop
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata: {{- include "tandem.metadata" $me | nindent 6 }}
    spec:
      {{- include "tandem.pod" $me | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "tandem.container" $me | nindent 10 }}
          command:
            - sh
            - -c
            # Exit codes 6, 7 and 28 mean that curl did not reach the node. That node is already down, so
            # restarting it costs nothing.
            - |
              for url; do
                echo "$url"
                curl --silent --show-error --fail-with-body --noproxy '*' --max-time 10 --cacert /etc/tandem/ca.pem "$url"
                case $? in 0 | 6 | 7 | 28) ;; *) exit 1 ;; esac
              done
            - can-stop
            {{- range untilStep 1 (add1 .Values.nodes.count | int) 1 }}
            - https://{{ $site }}-{{ . }}:{{ add $.Values.nodes.port 100 }}/can-stop
            {{- end }}
          volumeMounts:
            - { name: files, mountPath: /etc/tandem, readOnly: true }
      volumes:
        - name: files
          secret: { secretName: {{ $site }}-1, items: [{ key: ca.pem, path: ca.pem }] }
