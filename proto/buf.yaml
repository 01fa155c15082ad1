version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The services are tandem.v1.Routing and tandem.v1.Admin.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
