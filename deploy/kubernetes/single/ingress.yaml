# Answers are streams. Tell your controller not to buffer them, to wait for minutes, and to take bodies of 32 MiB.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: gateway
spec:
  tls:
    - hosts: [mcp.example.com]
      secretName: gateway-tls
  rules:
    - host: mcp.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: gateway
                port: { name: http }
