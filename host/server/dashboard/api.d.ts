// The replies of the daemon, as types. `cargo xtask wit` makes this file from the contracts.

declare namespace Api {
  type Given<T> = { [K in keyof T]?: T[K] extends unknown[] ? T[K] : Given<T[K]> };
  type Caller<S extends Record<keyof S, [object, object]>> = <M extends keyof S & string>(method: M, request: Given<S[M][0]>) => Promise<S[M][1]>;
  interface Admin {
    ListStages: [ListStagesRequest, ListStagesResponse];
    PauseStage: [PauseStageRequest, PauseStageResponse];
    ResumeStage: [ResumeStageRequest, ResumeStageResponse];
    GetStage: [GetStageRequest, GetStageResponse];
    Deploy: [DeployRequest, ChangeResponse];
    Rollback: [ChangeRequest, ChangeResponse];
    Promote: [ChangeRequest, ChangeResponse];
    Abort: [ChangeRequest, ChangeResponse];
    Reload: [ReloadRequest, ChangeResponse];
    Record: [RecordRequest, RecordResponse];
    GetRecordings: [GetRecordingsRequest, GetRecordingsResponse];
    Publish: [PublishRequest, PublishResponse];
    PublishBatch: [PublishBatchRequest, PublishBatchResponse];
    ListTopics: [ListTopicsRequest, ListTopicsResponse];
    GetTopic: [GetTopicRequest, GetTopicResponse];
    ListLags: [ListLagsRequest, ListLagsResponse];
    ListMessages: [ListMessagesRequest, ListMessagesResponse];
    CountMessages: [CountMessagesRequest, CountMessagesResponse];
    PurgeMessages: [RepairRequest, RepairResponse];
    RequeueMessages: [RepairRequest, RepairResponse];
    RewindMessages: [RepairRequest, RepairResponse];
    ScanState: [ScanStateRequest, ScanStateResponse];
    GetWiring: [GetWiringRequest, GetWiringResponse];
    ListRoutes: [ListRoutesRequest, ListRoutesResponse];
    ListBridges: [ListBridgesRequest, ListBridgesResponse];
    GetSettings: [GetSettingsRequest, GetSettingsResponse];
    ResolveRef: [ResolveRefRequest, ResolveRefResponse];
    GetRunLog: [GetRunLogRequest, GetRunLogResponse];
    ListHosts: [ListHostsRequest, ListHostsResponse];
    EvictHost: [EvictHostRequest, EvictHostResponse];
    WhoAmI: [WhoAmIRequest, Identity];
    SignIn: [SignInRequest, SignInResponse];
    SignOut: [SignOutRequest, SignOutResponse];
    CreateToken: [CreateTokenRequest, CreateTokenResponse];
    ListTokens: [ListTokensRequest, ListTokensResponse];
    RevokeToken: [RevokeTokenRequest, RevokeTokenResponse];
    ListAudit: [ListAuditRequest, ListAuditResponse];
    RepairScope: [RepairScopeRequest, RepairResponse];
    Notify: [NotifyRequest, NotifyResponse];
    CatchUp: [CatchUpRequest, CatchUpResponse];
  }
  interface MergeQueue {
    Explain: [ExplainRequest, ExplainResponse];
    SetMode: [SetModeRequest, SetModeResponse];
    ListEndings: [ListEndingsRequest, ListEndingsResponse];
    ListRequests: [ListRequestsRequest, ListRequestsResponse];
    Retry: [RetryRequest, RetryResponse];
  }
  interface SubmitQueueGateway {
    Ping: [PingRequest, PingResponse];
    Land: [LandRequest, LandResponse];
    Cancel: [CancelRequest, CancelResponse];
    GetRequestSummaryByID: [GetRequestSummaryByIDRequest, GetRequestSummaryByIDResponse];
    GetRequestSummaryByChangeURI: [GetRequestSummaryByChangeURIRequest, GetRequestSummaryByChangeURIResponse];
    List: [ListRequest, ListResponse];
    GetRequestHistoryByID: [GetRequestHistoryByIDRequest, GetRequestHistoryByIDResponse];
    GetRequestHistoryByChangeURI: [GetRequestHistoryByChangeURIRequest, GetRequestHistoryByChangeURIResponse];
    ListQueues: [ListQueuesRequest, ListQueuesResponse];
  }
  interface AuditEntry { offset: string; atMs: string; actor: string; action: string; detail: string; error: string; }
  interface Bridge { name: string; pipeline: string; send: string[]; receive: string[]; pending: string; oldestCreatedAtMs: string; sentHappy: string; sentBySweep: string; refusals: string; received: string; deadLetters: string; trouble: string; }
  interface Canary { scopes: string[]; percent: number; }
  interface CancelRequest { sqid: string; reason: string; queue: string; }
  interface CancelResponse { }
  interface CatchUpRequest { resumed: string; }
  interface CatchUpResponse { wasHeld: boolean; }
  interface Change { uris: string[]; }
  interface ChangeRequest { stages: string[]; actor: string; reason: string; digest: string; }
  interface ChangeResponse { stages: Stage[]; isRewired: boolean; }
  interface Component { stage: string; wasm: string; source: string; }
  interface CountMessagesRequest { selection?: Selection; withInbox: boolean; }
  interface CountMessagesResponse { count: string; endOffset: string; }
  interface CreateTokenRequest { name: string; roles: string[]; scopes: string[]; lifetimeMs: string; }
  interface CreateTokenResponse { token: string; }
  interface DeployRequest { components: Component[]; actor: string; probation?: number; shadow?: Shadow; canary?: Canary; }
  interface Difference { delivery: string; lines: string[]; }
  interface Ending { queuedAtMs: string; hasLanded: boolean; buildMs: string; lanes: number[]; isInEveryLane: boolean; }
  interface EvictHostRequest { name: string; }
  interface EvictHostResponse { }
  interface ExplainRequest { queue: string; }
  interface ExplainResponse { mode: Mode; notices: string[]; budget: number; runningBuilds: number; requests: Standing[]; candidates: Trial[]; }
  interface GetRecordingsRequest { stage: string; deadLetters: boolean; offset: string; }
  interface GetRecordingsResponse { bundle: string; count: number; }
  interface GetRequestHistoryByChangeURIRequest { changeUri: string; queue: string; }
  interface GetRequestHistoryByChangeURIResponse { histories: RequestHistory[]; }
  interface GetRequestHistoryByIDRequest { sqid: string; queue: string; }
  interface GetRequestHistoryByIDResponse { events: HistoryEvent[]; }
  interface GetRequestSummaryByChangeURIRequest { changeUri: string; queue: string; }
  interface GetRequestSummaryByChangeURIResponse { requests: RequestSummary[]; }
  interface GetRequestSummaryByIDRequest { sqid: string; queue: string; }
  interface GetRequestSummaryByIDResponse { request?: RequestSummary; }
  interface GetRunLogRequest { pipeline: string; scope: string; key: string; }
  interface GetRunLogResponse { log: string; }
  interface GetSettingsRequest { pipeline: string; scope: string; }
  interface GetSettingsResponse { settings: string; }
  interface GetStageRequest { stage: string; }
  interface GetStageResponse { stage?: Stage; history: HistoryEntry[]; differences: Difference[]; counters: Record<string, string>; }
  interface GetTopicRequest { pipeline: string; topic: string; scope: string; }
  interface GetTopicResponse { topic?: Topic; partitions: string; oldestAtMs: string; newestAtMs: string; retentionMs: string; countedMsAgo: string; }
  interface GetWiringRequest { }
  interface GetWiringResponse { pipelines: Pipeline[]; }
  interface HistoryEntry { action: string; digest: string; version: string; actor: string; atMs: string; reason: string; }
  interface HistoryEvent { timestampMs: string; status: string; lastError: string; metadata: Record<string, string>; type: string; event: string; }
  interface Host { name: string; address: string; pipelines: HostedPipeline[]; silentMs: string; }
  interface HostedPipeline { name: string; shards: number; files: string; takesShards: boolean; shardNumbers: number[]; }
  interface Identity { name: string; roles: string[]; scopes: string[]; version: string; }
  type Kind = "KIND_UNSPECIFIED" | "PURGE" | "REQUEUE" | "REWIND";
  interface Lag { pipeline: string; scope: string; topic: string; partition: string; pending: string; oldestOffset: string; newestOffset: string; oldestAtMs: string; wait?: Wait; }
  interface LandRequest { queue: string; change?: Change; strategy: Strategy; priority: Priority; targets: string[]; callerRoles: string[]; }
  interface LandResponse { sqid: string; }
  interface Link { topic: string; pipeline: string; stage: string; bridge: string; }
  interface ListAuditRequest { actor: string; action: string; beforeOffset: string; limit: number; }
  interface ListAuditResponse { entries: AuditEntry[]; }
  interface ListBridgesRequest { }
  interface ListBridgesResponse { bridges: Bridge[]; }
  interface ListEndingsRequest { queue: string; limit: number; }
  interface ListEndingsResponse { endings: Ending[]; flaky: number; }
  interface ListHostsRequest { }
  interface ListHostsResponse { hosts: Host[]; }
  interface ListLagsRequest { pipeline: string; scope: string; topic: string; stage: string; }
  interface ListLagsResponse { lags: Lag[]; countedMsAgo: string; }
  interface ListMessagesRequest { selection?: Selection; limit: number; newestFirst: boolean; olderThanMs: number; payloadBytes: number; }
  interface ListMessagesResponse { messages: Message[]; mayHaveMore: boolean; }
  interface ListQueuesRequest { }
  interface ListQueuesResponse { queues: Queue[]; }
  interface ListRequest { queue: string; receivedAtOrAfterMs: string; receivedBeforeMs: string; pageSize: number; pageToken: string; }
  interface ListRequestsRequest { queue: string; }
  interface ListRequestsResponse { open: RequestBrief[]; openCount: number; ended: RequestBrief[]; }
  interface ListResponse { requests: RequestSummary[]; nextPageToken: string; }
  interface ListRoutesRequest { pipeline: string; key?: string; }
  interface ListRoutesResponse { routes: Route[]; }
  interface ListStagesRequest { scope: string; }
  interface ListStagesResponse { stages: Stage[]; countedMsAgo: string; }
  interface ListTokensRequest { }
  interface ListTokensResponse { tokens: Token[]; }
  interface ListTopicsRequest { scope: string; }
  interface ListTopicsResponse { topics: Topic[]; countedMsAgo: string; }
  interface Message { offset: string; scope: string; partition: string; id: string; payload: string; metadata: Record<string, string>; publishedAtMs: string; failure: string; pipeline: string; topic: string; waits: Wait[]; }
  type Mode = "OPEN" | "PAUSED" | "DRAINING";
  interface NotifyRequest { look: boolean; scopes: Scope[]; }
  interface NotifyResponse { }
  interface Pause { scope: string; partition: string; reason: string; pausedAtMs: string; }
  interface PauseStageRequest { stage: string; scope: string; partition: string; reason: string; }
  interface PauseStageResponse { }
  interface Payload { json: string; id: string; }
  interface PayloadProblem { index: number; line: number; message: string; }
  interface PingRequest { message: string; }
  interface PingResponse { message: string; serviceName: string; timestamp: string; hostname: string; }
  interface Pipeline { name: string; scopes: string[]; stages: WiredStage[]; takesAnyScope: boolean; }
  type Priority = "NORMAL" | "HIGH" | "HOTFIX";
  interface Probation { length: number; passed: number; strikes: number; }
  interface PublishBatchRequest { pipeline: string; scope: string; topic: string; partition: string; payloads: Payload[]; isTrial: boolean; }
  interface PublishBatchResponse { problems: PayloadProblem[]; repeats: number; }
  interface PublishRequest { pipeline: string; scope: string; topic: string; partition: string; id: string; payload: string; delayMs: number; }
  interface PublishResponse { }
  interface Queue { name: string; }
  interface RecordRequest { stage: string; count: number; }
  interface RecordResponse { }
  interface ReloadRequest { actor: string; }
  interface RepairRequest { selection?: Selection; stage: string; }
  interface RepairResponse { count: string; nextAfterOffset: string; skipped: Skipped[]; }
  interface RepairScopeRequest { kind: Kind; repair?: RepairRequest; }
  interface RequestBrief { sqid: string; changeUris: string[]; status: string; detail: string; receivedAtMs: string; changedAtMs: string; }
  interface RequestHistory { sqid: string; events: HistoryEvent[]; }
  interface RequestSummary { sqid: string; queue: string; changeUris: string[]; receivedAtMs: string; status: string; lastError: string; metadata: Record<string, string>; }
  interface ResolveRefRequest { repository: string; ref: string; pipeline: string; scope: string; }
  interface ResolveRefResponse { commit: string; location: string; }
  interface ResumeStageRequest { stage: string; scope: string; partition: string; }
  interface ResumeStageResponse { lifted: number; }
  interface Retried { sqid: string; newSqid: string; reason: string; }
  interface RetryRequest { queue: string; sqids: string[]; callerRoles: string[]; }
  interface RetryResponse { requests: Retried[]; }
  interface RevokeTokenRequest { name: string; }
  interface RevokeTokenResponse { }
  interface Route { pipeline: string; topics: string[]; kind: string; to: string; exchange: string; exchangeType: string; binding: string; queue: string; tag: string; }
  interface ScanStateRequest { pipeline: string; scope: string; prefix: string; start: string; limit: number; }
  interface ScanStateResponse { entries: StateEntry[]; nextStart: string; }
  interface Scope { pipeline: string; name: string; }
  interface Selection { pipeline: string; scope: string; topic: string; deadLetters: boolean; partition: string; id: string; offsets: string[]; afterOffset: string; beforeOffset: string; failedIn: string; }
  interface SetModeRequest { queue: string; mode: Mode; reason: string; }
  interface SetModeResponse { previous: Mode; }
  interface Shadow { same: string; different: string; skipped: string; }
  interface SignInRequest { }
  interface SignInResponse { session: string; }
  interface SignOutRequest { }
  interface SignOutResponse { }
  interface Skipped { offset: string; reason: string; }
  interface Stage { pipeline: string; name: string; serving?: Version; consumes: string[]; pending: string; held: string; retrying: string; waitingFor: string; pauses: Pause[]; probation?: Probation; trial?: StageTrial; note: string; isHeld: boolean; deadLetters: string; oldestAtMs: string; handled: string; previous?: Version; }
  interface StageTrial { version?: Version; shadow?: Shadow; canary?: Canary; probation?: Probation; }
  interface Standing { sqid: string; priority: Priority; waitsFor: string; builds: Trial[]; chance: number; likelyAtMs: string; }
  interface StateEntry { key: string; value: string; }
  type Strategy = "DEFAULT" | "REBASE" | "SQUASH_REBASE" | "MERGE" | "PROMOTE";
  interface Token { name: string; roles: string[]; scopes: string[]; createdAtMs: string; expiresAtMs: string; }
  interface Topic { pipeline: string; key: string; message: string; subscribers: string[]; stored: string; pending: string; deadLetters: string; }
  interface Trial { buildId: string; sqids: string[]; state: string; chance: number; startedAtMs: string; }
  interface Version { digest: string; version: string; source: string; actor: string; deployedAtMs: string; }
  interface Wait { stage: string; failures: number; dueAtMs: string; reason: string; }
  interface WhoAmIRequest { }
  interface WiredStage { name: string; service: string; feeds: Link[]; fedBy: Link[]; }
}
