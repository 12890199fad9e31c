-- One schema serves every database. `db/dialect.rs` fills in the words in braces: a {key} is compared
-- and ordered byte by byte. MySQL has no partial indexes, and leaves their conditions out.

-- Every published message until retention removes it. Dead letters stay.
CREATE TABLE messages (
    seq             {rowid} PRIMARY KEY,
    pipeline        {key} NOT NULL,
    scope           {key} NOT NULL,
    topic           {key} NOT NULL,
    partition_key   {key} NOT NULL,
    id              {key},
    payload         {text} NOT NULL,
    metadata        {text},
    failure         {text},
    published_at_ms BIGINT NOT NULL,
    -- When a stage last settled it, or a little later. Retention counts from here once no delivery is left.
    settled_at_ms   BIGINT NOT NULL,
    -- 2 for a dead letter, or else 1 if it has an id, or else 0.
    kind            BIGINT NOT NULL,
    -- The stage or the bridge that made it a dead letter.
    failed_in       {key}
);
CREATE INDEX messages_by_id ON messages (kind, pipeline, scope, topic, partition_key, id) WHERE kind = 1 OR kind = 2;
CREATE INDEX messages_by_topic ON messages (pipeline, topic, seq, scope, partition_key);

-- A message that a stage has yet to settle. One settled before its commit never gets a row.
CREATE TABLE deliveries (
    seq           BIGINT NOT NULL,
    stage         {key} NOT NULL,
    pipeline      {key} NOT NULL,
    scope         {key} NOT NULL,
    topic         {key} NOT NULL,
    partition_key {key} NOT NULL,
    failures      BIGINT NOT NULL,
    due_at_ms     BIGINT NOT NULL,
    waiting_for   {text},
    -- The inserted stages that have passed it on, with spaces between.
    cleared_by    {text} NOT NULL,
    PRIMARY KEY (seq, stage)
) {clustered};
CREATE INDEX deliveries_by_partition ON deliveries (pipeline, scope, stage, topic, partition_key, seq);

-- Messages from another scope, and delayed ones. The scope's owner moves each into `messages`.
CREATE TABLE inbox (
    seq             {rowid} PRIMARY KEY,
    pipeline        {key} NOT NULL,
    scope           {key} NOT NULL,
    topic           {key} NOT NULL,
    partition_key   {key} NOT NULL,
    id              {key},
    payload         {text} NOT NULL,
    metadata        {text},
    failure         {text},
    published_at_ms BIGINT NOT NULL,
    due_at_ms       BIGINT NOT NULL
);
CREATE INDEX inbox_by_scope ON inbox (pipeline, scope, due_at_ms, seq);

-- The outbox: messages that an outside system has yet to confirm.
CREATE TABLE reminders (
    id             {key} PRIMARY KEY,
    pipeline       {key} NOT NULL,
    -- The bridge that sends it.
    class          {key} NOT NULL,
    -- Until then the sweeper leaves it alone. A failure puts it off.
    fresh_until_ms BIGINT NOT NULL,
    failures       BIGINT NOT NULL,
    created_at_ms  BIGINT NOT NULL,
    scope          {key} NOT NULL,
    -- A JSON object.
    labels         {text} NOT NULL,
    content_type   {text} NOT NULL,
    payload        {bytes} NOT NULL
);

CREATE TABLE state (
    pipeline      {key} NOT NULL,
    scope         {key} NOT NULL,
    state_key     {long key} NOT NULL,
    value         {text} NOT NULL,
    written_at_ms BIGINT NOT NULL,
    PRIMARY KEY (pipeline, scope, state_key)
) {clustered};

-- An empty scope or partition means all of them.
CREATE TABLE pauses (
    pipeline      {key} NOT NULL,
    stage         {key} NOT NULL,
    scope         {key} NOT NULL,
    partition_key {key} NOT NULL,
    reason        {text} NOT NULL,
    paused_at_ms  BIGINT NOT NULL,
    PRIMARY KEY (pipeline, stage, scope, partition_key)
) {clustered};

-- The definition that each pipeline last ran with, as JSON.
CREATE TABLE pipelines (
    pipeline   {key} PRIMARY KEY,
    definition {text} NOT NULL
);

-- The versions that each stage runs and can go back to, as JSON.
CREATE TABLE stages (
    pipeline {key} NOT NULL,
    stage    {key} NOT NULL,
    versions {text} NOT NULL,
    PRIMARY KEY (pipeline, stage)
);

-- Components by their SHA-256, in parts that fit any database's packets.
CREATE TABLE components (
    digest {key} NOT NULL,
    part   BIGINT NOT NULL,
    bytes  {bytes} NOT NULL,
    PRIMARY KEY (digest, part)
);

-- Who changed which stage, and when. Stages that changed together share a number.
CREATE TABLE deploys (
    pipeline {key} NOT NULL,
    stage    {key} NOT NULL,
    number   BIGINT NOT NULL,
    action   {text} NOT NULL,
    digest   {text} NOT NULL,
    version  {text} NOT NULL,
    actor    {text} NOT NULL,
    at_ms    BIGINT NOT NULL,
    reason   {text} NOT NULL,
    PRIMARY KEY (pipeline, stage, number)
) {clustered};

-- Deliveries with all that they read, as JSON. Only a stage's latest are kept.
CREATE TABLE recordings (
    pipeline       {key} NOT NULL,
    stage          {key} NOT NULL,
    is_dead_letter BIGINT NOT NULL,
    seq            BIGINT NOT NULL,
    recording      {text} NOT NULL,
    PRIMARY KEY (pipeline, stage, is_dead_letter, seq)
);

CREATE TABLE tokens (
    name          {key} PRIMARY KEY,
    -- The SHA-256 of its secret.
    digest        {text} NOT NULL,
    -- These two are JSON lists.
    roles         {text} NOT NULL,
    scopes        {text} NOT NULL,
    created_at_ms BIGINT NOT NULL,
    -- 0 for never.
    expires_at_ms BIGINT NOT NULL
);

-- A sign-in to the dashboard. It ends with the token that opened it.
CREATE TABLE sessions (
    digest        {key} PRIMARY KEY,
    token_digest  {key} NOT NULL,
    expires_at_ms BIGINT NOT NULL
);

-- Who asked for which change.
CREATE TABLE audit (
    seq    {rowid} PRIMARY KEY,
    at_ms  BIGINT NOT NULL,
    actor  {key} NOT NULL,
    action {key} NOT NULL,
    detail {text} NOT NULL,
    -- Empty unless it was refused or failed.
    error  {text} NOT NULL
);

-- The running hosts. A host's leases last as long as its row.
CREATE TABLE hosts (
    name          {key} PRIMARY KEY,
    -- New each time that the host joins. Every commit checks it.
    fence         BIGINT NOT NULL,
    -- The low byte of the offsets that it gives out.
    seat          BIGINT NOT NULL,
    address       {text} NOT NULL,
    -- Those that it takes shards of, with spaces between.
    pipelines     {text} NOT NULL,
    -- For each pipeline that it was told to run, `name=digest` of its wiring and components.
    files         {text} NOT NULL,
    token_digest  {text} NOT NULL,
    -- By the database's clock.
    expires_at_ms BIGINT NOT NULL
);

CREATE TABLE leases (
    pipeline {key} NOT NULL,
    shard    BIGINT NOT NULL,
    host     {key} NOT NULL,
    PRIMARY KEY (pipeline, shard)
) {clustered};

-- `counters.rs` says what each means.
CREATE TABLE counters (
    name  {key} PRIMARY KEY,
    value BIGINT NOT NULL
);
INSERT INTO counters (name, value)
    VALUES ('fence', 0), ('deploys', 0), ('pauses', 0), ('tokens', 0), ('tokens_made', 0), ('id_floor', 0), ('moved', 0);
