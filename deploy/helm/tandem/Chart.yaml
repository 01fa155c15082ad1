apiVersion: v2
name: tandem
description: One site of Tandem, with its nodes and its proxies
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
