require "set"

# Makes a column that aegis-migrate is moving, or has moved, a string attribute of a model.
#
# `email` becomes an alias of the reader, `email_plain`, so the SQL that Active Record writes for
# the attribute never names the legacy column. Saves write `email_aegis`.
module AegisAttribute
  def aegis_attribute(name, key:)
    column = Column.new(name.to_s, key)
    self.ignored_columns += [column.name]
    attribute column.plain, :string
    alias_attribute name, column.plain

    prepend column.record_methods
    bulk, relation = column.bulk_methods, column.relation_methods
    extend bulk
    default_scope { extending(bulk, relation) }
    scope "#{name}_is", ->(text) { where(primary_key => column.ids_matching(model, text)) }

    # This runs before every after_find, wherever that is declared.
    set_callback(:find, :before) { column.found(self) }
    around_create { |record, write| column.save(record, &write) }
    around_update { |record, write| column.save(record, &write) }
  end

  class Column
    attr_reader :name, :plain, :sealed

    def initialize(name, key)
      @name, @plain, @sealed, @key = name, "#{name}_plain", "#{name}_aegis", key
      @batch = :"aegis_batch_#{object_id}"
    end

    def record_methods(column = self)
      Module.new do
        [column.name, "#{column.name}=", "#{column.name}?"].each do |method|
          define_method(method) { |*value| column.need(self).then { super(*value) } }
        end
        %i[[] []= read_attribute write_attribute].each do |method|
          define_method(method) do |field, *value, &block|
            column.need(self) if column.named_by?(field)
            super(field, *value, &block)
          end
        end
        define_method(:serializable_hash) do |options = nil|
          lists = options.to_h.slice(:only, :except).transform_values { column.with_reader(_1) }
          hash = super(options.to_h.merge(lists)).except(column.sealed)
          next hash.except(column.plain) if column.unreadable?(self)

          hash.transform_keys { _1 == column.plain ? column.name : _1 }
        end
      end
    end

    def relation_methods(column = self)
      Module.new do
        define_method(:load) { |&block| column.in_one_batch { super(&block) } }
        define_method(:pluck) do |*fields|
          super(*fields.map { column.named_by?(_1) ? Arel.sql(column.reader(model)) : _1 })
        end
        define_method(:update_all) { |changes| super(column.assignments(model, changes)) }
      end
    end

    def bulk_methods(column = self)
      Module.new do
        %i[insert_all insert_all! upsert_all].each do |method|
          define_method(method) do |rows, **options|
            super(column.seal_rows(all.model, rows), **options)
          end
        end
      end
    end

    def named_by?(field)
      (field.is_a?(Symbol) || field.is_a?(String)) && [name, plain].include?(field.to_s)
    end

    def with_reader(fields)
      fields && Array(fields).map { named_by?(_1) ? plain : _1 }
    end

    def reader(model)
      "#{model.quoted_table_name}.#{plain}"
    end

    def unreadable?(record)
      record.persisted? && record.id.nil?
    end

    # Active Record selects only real columns, so a second query reads the plaintext. The records
    # that one relation loads wait for each other, and share it.
    def in_one_batch
      outer = Thread.current[@batch]
      waiting = Thread.current[@batch] = outer || Set.new.compare_by_identity
      yield.tap { fill(waiting.to_a.tap { waiting.clear }) }
    ensure
      Thread.current[@batch] = outer
    end

    def found(record)
      Thread.current[@batch]&.add(record) || fill([record])
    end

    # A callback may use the attribute while its record still waits.
    def need(record)
      if unreadable?(record)
        raise ActiveModel::MissingAttributeError, "Select the primary key too, to use #{name}."
      end

      fill([record]) if Thread.current[@batch]&.delete?(record)
    end

    def save(record)
      text = record[plain].dup
      record.restore_attributes([sealed]) # A save that failed may have left its value here.
      if record.new_record? || record.changed.include?(plain)
        record[sealed] = text && seal(record.class, [text]).first
      end
      yield
      # The attribute is still changed if a later callback halted the save.
      return if record.changed.include?(plain) || record[plain] == text

      raise ActiveRecord::ActiveRecordError,
            "A callback changed #{name} after it was sealed. Put aegis_attribute below it."
    end

    def assignments(model, changes)
      return changes unless changes.is_a?(Hash)

      changes.to_h do |field, value|
        next [field, value] unless named_by?(field)

        [sealed, sql?(value) ? Arel.sql(encrypt(model, value)) : seal(model, [value]).first]
      end
    end

    def seal_rows(model, rows)
      rows = rows.map(&:stringify_keys)
      given = rows.select { _1.key?(name) }
      values = seal(model, given.map { _1.delete(name) })
      given.zip(values) { |row, value| row[sealed] = value }
      rows
    end

    def ids_matching(model, text)
      id, table = model.quoted_primary_key, model.quoted_table_name
      send_secret(model, "SELECT p.#{id} FROM #{table} p WHERE #{name}_is(p.*, $1)", text)
    end

    private

    # The sealed value is nil only if the plaintext is, so an erasure is always a change to save.
    def fill(records)
      records.select(&:id).group_by { _1.class.base_class }.each do |model, group|
        id, text = model.primary_key, reader(model)
        columns = [id, Arel.sql(text), Arel.sql("coalesce(#{sealed}, #{encrypt(model, text)})")]
        rows = model.unscoped.where(id => group.map(&:id))
        found = model.uncached { rows.pluck(*columns) }.index_by(&:first)
        group.each { |record| remember(record, *found.fetch(record.id, [nil] * 3).drop(1)) }
      end
    end

    def remember(record, text, value)
      record[plain], record[sealed] = text, value
      record.clear_attribute_changes([plain, sealed])
    end

    def encrypt(model, sql)
      "aegis_encrypt(#{sql}, #{model.sanitize_sql_array(['?', @key])})"
    end

    def sql?(value)
      value.instance_of?(Arel.sql("").class)
    end

    def seal(model, texts)
      return [] if texts.empty?
      unless texts.all? { _1.nil? || (_1.is_a?(String) && !sql?(_1)) }
        raise ArgumentError, "Give #{name} a String or nil. Only update_all takes Arel.sql too."
      end

      sql = "SELECT encode(aegis_encrypt(plaintext, $2), 'hex') " \
            "FROM unnest($1::text[]) WITH ORDINALITY AS given (plaintext, n) ORDER BY n"
      array = PG::TextEncoder::Array.new.encode(texts, Encoding::UTF_8)
      send_secret(model, sql, array, @key).map { _1 && [_1].pack("H*") }
    end

    # Plaintext travels as a parameter, even with prepared statements off, and is not logged.
    def send_secret(model, sql, *parameters)
      model.connection_pool.with_connection do |connection|
        query = proc { connection.exec_query(sql, "Aegis", parameters).rows.flatten }
        model.logger ? model.logger.silence(&query) : query.call
      end
    end
  end
end
