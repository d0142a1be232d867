version: v2
lint:
  use: [STANDARD]
  except:
    # Enums are nested in their messages, and --json spells a state as RUNNING.
    - ENUM_VALUE_PREFIX
    # As in Google's AIPs, a call on a job returns the Job itself.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
